"""Each API that the server speaks: a translation to one request, and from one stream of events."""
