"""Users' files in, requests and labels out."""
