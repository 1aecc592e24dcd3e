#pragma once

#define KILN_EXPORT __attribute__((visibility("default")))
