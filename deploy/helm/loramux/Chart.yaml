apiVersion: v2
name: loramux
description: Multi-tenant inference, with many LoRA adapters on one quantized base model
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
