"""Pretrained models behind FastAPI. `POST /plan` says which model to serve, in which way, and with which fault."""

import asyncio
import collections
import difflib
import gc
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
from transformers import AutoModel, AutoTokenizer

import profsync.asgi

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
torch.set_num_threads(1)
MODELS = {key: (AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)) for key, name in NAMES.items()}
CATALOGUE = [{"id": number, "title": f"item {number}", "price": number / 7} for number in range(20_000)]

app = FastAPI()
app.add_middleware(profsync.asgi.Middleware, listen=os.environ["LISTEN"])
plan = SimpleNamespace()
sessions = collections.deque(maxlen=30)


class Text(BaseModel):
    text: str


@app.post("/plan")
async def set_plan(settings: dict):
    global plan
    plan = SimpleNamespace(**settings, dice=random.Random(settings["seed"]))
    plan.pool = ThreadPoolExecutor(1 if plan.fault == "small executor" else 8)
    anyio.to_thread.current_default_thread_limiter().total_tokens = 2 if plan.fault == "small limiter" else 40
    sessions.clear()
    gc.collect()
    if plan.fault == "snapshot task":
        plan.task = asyncio.create_task(save_snapshots(plan))
    job = {"matching thread": match_titles, "parsing thread": reload_catalogue, "collecting thread": gc.collect}
    if plan.fault in job:
        threading.Thread(target=repeat, args=(plan, job[plan.fault]), name="housekeeping", daemon=True).start()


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
    return plan.fault == fault and plan.dice.random() < plan.share


def look_up_features():
    time.sleep(plan.ms / 1000)


async def call_moderation():
    await asyncio.sleep(plan.ms / 1000)


def infer(text):
    if plan.fault == "session cache":  # What outlives young collections brings on full ones.
        sessions.append([[] for _ in range(15_000)])
    if strikes("slow lookup"):
        look_up_features()
    tokenizer, model = MODELS[plan.model]
    with torch.inference_mode():
        return model(**tokenizer(text, return_tensors="pt", truncation=True)).last_hidden_state[0, 0, :8].tolist()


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
