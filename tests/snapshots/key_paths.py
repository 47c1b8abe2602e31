def list_key_paths(value, prefix=""):
    """Returns the sorted paths of all keys in the JSON `value`, such as `shards[].rows`."""
    if isinstance(value, list | tuple):
        return sorted({path for item in value for path in list_key_paths(item, f"{prefix}[]")})
    if not isinstance(value, dict):
        return []
    children = {f"{prefix}.{key}".removeprefix("."): item for key, item in value.items()}
    return sorted({*children, *(path for key, item in children.items() for path in list_key_paths(item, key))})
