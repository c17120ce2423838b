lanner_test(quant lanner_quant)
