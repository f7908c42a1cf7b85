"""One module for each part. Its run(options) yields tables, and it imports no other part."""
