"""The one generation loop. Its clients add requests, step, and abort."""
