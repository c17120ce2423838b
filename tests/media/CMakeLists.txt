lanner_driver(image lanner_media)
