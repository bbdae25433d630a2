"""Grammars and schemas as people write them, put into the forms that llguidance follows."""
