"""Tools that are WebAssembly modules."""
