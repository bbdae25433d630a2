"""Token ids and arrays in, token ids and arrays out. Nothing here knows about text, and nothing prints."""
