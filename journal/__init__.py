"""Events, the payload codec, and the store contract with the values that cross it. No I/O."""
