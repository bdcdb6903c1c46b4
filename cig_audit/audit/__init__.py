"""The unit of work: a retriever, one query and its pixels in, records out. Nothing here touches a file."""
