apiVersion: v2
name: kvgate
description: vLLM behind kvgate, which admits requests by their cost in GPU memory
version: 0.1.0
kubeVersion: ">=1.30.0-0" # for native sidecars, and for sleep in preStop
