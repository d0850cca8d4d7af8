# ALBAR (Fioresi et al., ICLR 2025), with the loss weights of the authors' code.
_base_ = ["{{$BGDEBIAS_BASE:plain.py}}"]

model = dict(type="ALBAR" + _base_.model.type, adversarial=1, entropy=4.25, penalty=10)
