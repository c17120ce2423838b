lanner_test(engine lanner_engine)
lanner_gpu_tests(engine */GPU)
