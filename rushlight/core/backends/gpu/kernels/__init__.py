"""Each function adds one operation's WGSL to a shader."""
