"""Conversations to ids, and a reply's ids back to a message."""

from rushlight.prompts.load import TEMPLATE_NAMES, load_template
from rushlight.prompts.messages import Message, ToolCall
from rushlight.prompts.protocol import Delta, Reader, Template

__all__ = ["TEMPLATE_NAMES", "Delta", "Message", "Reader", "Template", "ToolCall", "load_template"]
