"""Chat templates: sandboxed rendering, and locating the replies in the output."""
