lanner_test(offload op_suite lanner_engine)
lanner_gpu_tests(offload */GPU_*)
