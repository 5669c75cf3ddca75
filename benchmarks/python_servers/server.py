"""Pretrained models behind FastAPI. `POST /plan` says which model to serve, in which way, and with which fault."""

import asyncio
import collections
import difflib
import gc
import itertools
import json
import os
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anyio
import torch
from fastapi import FastAPI
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer

import profsync.asgi

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
torch.set_num_threads(1)
MODELS = {key: (AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)) for key, name in NAMES.items()}
MODELS["t5"] = tuple(kind.from_pretrained("google-t5/t5-small") for kind in (AutoTokenizer, AutoModelForSeq2SeqLM))
CATALOGUE = [{"id": number, "title": f"item {number}", "price": number / 7} for number in range(20_000)]

app = FastAPI()
app.add_middleware(profsync.asgi.Middleware, listen=os.environ["LISTEN"])
plan = SimpleNamespace()
sessions = collections.deque(maxlen=30)
labels_lock = threading.Lock()


class Text(BaseModel):
    text: str


@app.post("/plan")
async def set_plan(settings: dict):
    global plan
    plan = SimpleNamespace(**settings, dice=random.Random(settings["seed"]), calls=itertools.count())
    plan.pool = ThreadPoolExecutor(1 if plan.fault == "small executor" else 8)
    anyio.to_thread.current_default_thread_limiter().total_tokens = 2 if plan.fault == "small limiter" else 40
    sessions.clear()
    gc.collect()
    if plan.fault == "snapshot task":
        plan.task = asyncio.create_task(save_snapshots(plan))
    if plan.route == "/batched":
        plan.queue = asyncio.Queue()
        plan.task = asyncio.create_task(run_batches(plan.queue))
    job = {
        "matching thread": match_titles,
        "parsing thread": reload_catalogue,
        "collecting thread": gc.collect,
        "held lock": refresh_labels,
        "healthy, with a chore": lambda: json.dumps(CATALOGUE[:3000]),
    }.get(plan.fault)
    if job:
        threading.Thread(target=repeat, args=(plan, job), name="housekeeping", daemon=True).start()


def repeat(own_plan, job):
    while plan is own_plan:
        time.sleep(own_plan.dice.uniform(0.6, 1.2))
        job()


def match_titles():
    end = time.thread_time() + plan.ms / 1000
    while time.thread_time() < end:
        difflib.SequenceMatcher(None, "item 12345 in blue", plan.dice.choice(CATALOGUE)["title"]).ratio()


def reload_catalogue():
    json.loads("[" + "1.2345678901234567e-300," * (2000 * plan.ms) + "0]")


async def save_snapshots(own_plan):
    while plan is own_plan:
        await asyncio.sleep(own_plan.dice.uniform(0.6, 1.2))
        for _ in range(own_plan.ms // 20):
            json.dumps(CATALOGUE)


def strikes(fault):
    return plan.fault == fault and next(plan.calls) % plan.every == 0


def look_up_features():
    time.sleep(plan.ms / 1000)


def refresh_labels():
    with labels_lock:
        time.sleep(1.5 * plan.ms / 1000)


def read_labels():
    with labels_lock:
        return ["negative", "positive"]


async def call_moderation():
    await asyncio.sleep(plan.ms / 1000)


def infer(text):
    if plan.fault == "session cache":  # What outlives young collections brings on full ones.
        sessions.append([[] for _ in range(15_000)])
    if strikes("slow lookup"):
        look_up_features()
    read_labels()
    tokenizer, model = MODELS[plan.model]
    inputs = tokenizer(text, return_tensors="pt", truncation=True, padding=True)
    with torch.inference_mode():
        if plan.model == "t5":
            return model.generate(**inputs, max_new_tokens=10).tolist()
        return model(**inputs).last_hidden_state[:, 0, :8].tolist()


async def run_batches(queue):
    while True:
        batch = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
        answers = await asyncio.to_thread(infer, [text for text, _ in batch])
        for (_, future), answer in zip(batch, answers, strict=True):
            future.set_result(answer)


@app.post("/batched")
async def in_a_batch(body: Text):
    future = asyncio.get_running_loop().create_future()
    plan.queue.put_nowait((body.text, future))
    return await future


@app.post("/status")
async def status():
    await asyncio.sleep(0.01)


@app.post("/def")
def in_handler_thread(body: Text):
    return infer(body.text)


@app.post("/async/{how}")
async def from_the_loop(how: str, body: Text):
    if strikes("sleep on loop"):
        look_up_features()
    if strikes("slow dependency"):
        await call_moderation()
    if how == "loop":
        return infer(body.text)
    if how == "executor":
        return await asyncio.get_running_loop().run_in_executor(plan.pool, infer, body.text)
    return await (asyncio.to_thread if how == "to_thread" else run_in_threadpool)(infer, body.text)


@app.post("/validate")
def validate():
    return bool(re.fullmatch(r"(\w+\s?)+", "a" * 20 + "!"))


@app.post("/catalogue")
async def catalogue():
    return CATALOGUE[: 30 * plan.ms]


@app.post("/download")
def download():
    time.sleep(4 * plan.ms / 1000)
