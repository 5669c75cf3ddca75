"""A sentiment model behind FastAPI, which `profsync capture --host http://127.0.0.1:8520` can record.

pip install . torch transformers
uvicorn examples.fastapi_server:app
curl 127.0.0.1:8000/sentiment -H 'Content-Type: application/json' -d '{"text": "It works"}'
"""

import os

import torch
from fastapi import FastAPI
from pydantic import BaseModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import profsync.asgi
from profsync import annotate

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME)

app = FastAPI()
app.add_middleware(profsync.asgi.Middleware, listen=os.environ.get("PROFILER_ADDRESS", "127.0.0.1:8520"))


class Review(BaseModel):
    text: str


@app.post("/sentiment")
def sentiment(review: Review):
    with annotate.span("tokenize"):
        inputs = tokenizer(review.text, return_tensors="pt", truncation=True)
    with torch.inference_mode():
        best = model(**inputs).logits.argmax().item()
    return {"label": model.config.id2label[best]}
