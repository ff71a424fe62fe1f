"""Other wire protocols, as translators over the same turns. They stream through `transport/streaming.py`."""
