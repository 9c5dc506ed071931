apiVersion: v2
name: weir
description: Weir's router, with prefill and decode workers
version: 0.1.0
appVersion: 0.1.0
