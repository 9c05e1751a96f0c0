"""Code on the Hub can import only from its own folder. Saving a processor replaces this file with the real one."""

from slidefree.intensity import *  # noqa: F403
