lanner_test(grammar lanner_grammar)
lanner_driver(grammar lanner_grammar)
lanner_driver(mask_time lanner_grammar)
