"""Where OpenAI's protocol is spoken, and which variable holds the key for each host."""

from pipeflow.services.wire.endpoint import API

OPENAI = API(
    name="openai",
    base_url="https://api.openai.com/v1",
    key_variables={
        "openai.com": ("OPENAI_API_KEY",),
        "groq.com": ("GROQ_API_KEY",),
        "openrouter.ai": ("OPENROUTER_API_KEY",),
        "openai.azure.com": ("AZURE_OPENAI_API_KEY",),
        "cognitiveservices.azure.com": ("AZURE_OPENAI_API_KEY",),
        "services.ai.azure.com": ("AZURE_OPENAI_API_KEY",),
    },
)
# Where OpenAI's own models are served, by OpenAI's rules. Other hosts only speak its protocol.
OWN_DOMAINS = ("openai.com", "azure.com")
