#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "recipe/settings.hpp"

namespace keel {

// A numbered sequence of samples, each of `seq_length + 1` token ids.
class Samples {
 public:
  virtual ~Samples() = default;
  virtual int64_t seq_length() const = 0;
  // A pure function of `index`. Throws InputError, naming file and position, for an id outside the vocabulary.
  virtual void read(int64_t index, std::span<int32_t> tokens) const = 0;
};

struct ValidationSet {
  std::string name;
  std::shared_ptr<const Samples> samples;
  int64_t count = 0;  // within `eval.tokens`, and at least 1
};

struct Dataset {
  // Endless: sample n is the run's n-th, counted on from epoch to epoch.
  std::shared_ptr<const Samples> train;
  int64_t samples_per_epoch = 0;  // 0 for `random`, which never repeats
  std::vector<ValidationSet> validation;
};

// Opens and checks every source, in time and memory that do not grow with a token file's size.
Dataset open_dataset(const Settings& settings);

}  // namespace keel
