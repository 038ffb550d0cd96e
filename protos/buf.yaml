version: v2
lint:
  use:
    - STANDARD
  ignore:
    - loramux/oip # Its names are the Open Inference Protocol's.
breaking:
  use:
    - FILE
