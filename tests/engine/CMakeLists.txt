lanner_test(engine lanner_measure)
lanner_gpu_tests(engine */GPU*)
