"""Chat messages: the record schemas that contain them, and the templates that render them."""
