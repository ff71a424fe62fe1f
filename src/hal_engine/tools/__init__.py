"""Tools: how they are declared, validated and permitted."""
