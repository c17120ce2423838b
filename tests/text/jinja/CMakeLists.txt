lanner_test(jinja lanner_jinja)
