// Everything that a training loop needs. rule.h, mpi.h, nccl.h, layers.h, torch.h and c.h are opt-in.
#pragma once

#include "fp8opt/checkpoint.h"
#include "fp8opt/config.h"
#include "fp8opt/context.h"
#include "fp8opt/error.h"
#include "fp8opt/fp8_optimizer.h"
#include "fp8opt/optimizer.h"
#include "fp8opt/parameter.h"
#include "fp8opt/products.h"
#include "fp8opt/recipe.h"
#include "fp8opt/report.h"
#include "fp8opt/scaling_tensor.h"
#include "fp8opt/tensor.h"
#include "fp8opt/throughput.h"
#include "fp8opt/version.h"
