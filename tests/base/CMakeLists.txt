lanner_test(base lanner_base)
