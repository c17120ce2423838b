lanner_test(reply lanner_reply)
