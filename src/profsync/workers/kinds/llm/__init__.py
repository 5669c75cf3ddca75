"""vLLM and SGLang, whose every stream freezes while a trace is written. docs/start/llm-servers.md has the reasoning.

`vllm.py` and `sglang.py` have what differs between them. Start at `session.py`.
"""
