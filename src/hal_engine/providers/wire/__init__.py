"""What the vendors' adapters share: sending a request, reading its stream, and wording its failures."""
