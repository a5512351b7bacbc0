"""gradwire behind the interfaces of other libraries."""
