lanner_driver(chat lanner_chat)
