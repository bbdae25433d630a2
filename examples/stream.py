"""Print a reply as it is written."""

import rushlight

model = rushlight.load()
stream = model.stream("Why is the sky blue? Answer in one sentence.", temp=0, max_tokens=40)
for text in stream:
    print(text, end="", flush=True)
print(f"\n\n{stream.result().timings}")
