"""A platform plugin that lets vLLM's Ray executor place CPU workers.

Upstream's CPU platform names no Ray resource, so each host offers one logical GPU.
"""


def register():
    return f"{__name__}.Platform"


def __getattr__(name):
    """vLLM imports this module before it can import any platform."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform

    globals()[name] = type(name, (CpuPlatform,), {"ray_device_key": "GPU"})
    return globals()[name]
