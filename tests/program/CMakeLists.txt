lanner_test(program op_suite)
