apiVersion: v2
name: tokenmill
description: A fast, repeatable, OpenAI-compatible LLM server
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.23.0-0"
