#include "checkpoint/hf_tensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/hf_config.hpp"
#include "checkpoint/json_file.hpp"
#include "core/log.hpp"
#include "model/gpt.hpp"

namespace keel {
namespace {

struct Names {
  std::string_view keel;
  std::string_view gpt2;
  std::string_view llama;
};

// Each is the start of a name. Parameters that get the same name are stacked.
constexpr Names kBlock = {"blocks.", "transformer.h.", "model.layers."};
constexpr Names kLayers[] = {{"embedding.tokens", "transformer.wte.weight", "model.embed_tokens.weight"},
                             {"embedding.positions", "transformer.wpe.weight", ""},
                             {"final_norm.", "transformer.ln_f.", "model.norm."},
                             {"head.", "lm_head.", "lm_head."},
                             {"attention_norm.", "ln_1.", "input_layernorm."},
                             {"attention.query.", "attn.c_attn.", "self_attn.q_proj."},
                             {"attention.key.", "attn.c_attn.", "self_attn.k_proj."},
                             {"attention.value.", "attn.c_attn.", "self_attn.v_proj."},
                             {"attention.output.", "attn.c_proj.", "self_attn.o_proj."},
                             {"mlp_norm.", "ln_2.", "post_attention_layernorm."},
                             {"mlp.gate.", "", "mlp.gate_proj."},
                             {"mlp.up.", "mlp.c_fc.", "mlp.up_proj."},
                             {"mlp.down.", "mlp.c_proj.", "mlp.down_proj."}};

std::string hf_name(std::string_view name, Family hf_class) {
  const auto spelling = [&](const Names& names) { return hf_class == Family::gpt2 ? names.gpt2 : names.llama; };
  std::string result;
  if (name.starts_with(kBlock.keel)) {
    name.remove_prefix(kBlock.keel.size());
    const size_t number = name.find('.') + 1;
    result.append(spelling(kBlock)).append(name.substr(0, number));
    name.remove_prefix(number);
  }
  const auto* layer = std::ranges::find_if(kLayers, [&](const Names& names) { return name.starts_with(names.keel); });
  KEEL_CHECK(layer != std::end(kLayers) && !spelling(*layer).empty());
  name.remove_prefix(layer->keel.size());
  return result.append(spelling(*layer)).append(name == "gain" ? "weight" : name);
}

std::set<Path> weight_files(const Path& folder) {
  const Path index = folder / "model.safetensors.index.json";
  if (std::filesystem::exists(folder / "model.safetensors")) return {folder / "model.safetensors"};
  if (!std::filesystem::exists(index)) {
    throw InputError(
        "{} has no model.safetensors; if it holds pickled weights, load it in transformers and call save_pretrained",
        folder.string());
  }
  return reading_json(index, [&] {
    const nlohmann::json content = read_json(index);
    std::set<Path> files;
    for (const auto& file : content.at("weight_map")) files.insert(folder / Path(file.get<std::string>()).filename());
    return files;
  });
}

// Tensors that files hold although they are no parameters, or are tied to another.
bool is_redundant(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".masked_bias") || name.ends_with(".inv_freq") ||
         name == "lm_head.weight";
}

class HfReader final : public StateSource {
 public:
  HfReader(const Path& folder, const Architecture& model) {
    std::map<std::string, Place> unused;
    for (const Path& file : weight_files(folder)) {
      for (const safetensors::Entry& entry : safetensors::read_header(File::open(file)))
        unused[entry.name] = {file, entry};
    }
    for (const HfTensor& tensor : hf_tensors(model)) {
      auto found = unused.extract(tensor.name);
      // A file saved from the bare model, as OpenAI's GPT-2 was, lacks the first part of each name.
      if (!found) found = unused.extract(tensor.name.substr(tensor.name.find('.') + 1));
      if (!found) throw InputError("{} lacks the tensor '{}'", folder.string(), tensor.name);
      Place place = found.mapped();
      if (place.entry.shape != tensor.shape()) {
        throw InputError("{}: '{}' is {}, and config.json makes it {}", place.file.string(), place.entry.name,
                         fmt::join(place.entry.shape, " x "), fmt::join(tensor.shape(), " x "));
      }
      place.transposed = tensor.transposed;
      for (const Declaration& part : tensor.parts) {
        places_[part.name] = place;
        place.first_row += part.rows;
      }
    }
    std::erase_if(unused, [](const auto& item) { return is_redundant(item.first); });
    if (!unused.empty()) {
      log::warn("{} holds {} tensors that its config.json has no use for, such as '{}'", folder.string(), unused.size(),
                unused.begin()->first);
    }
  }

  void read(const Parameter& parameter, StateKind /*kind*/, const Rectangle& part, std::span<float> out) override {
    const Place& place = places_.at(parameter.name);
    const File file = File::open(place.file);
    const int64_t row = place.first_row + part.row;
    if (place.transposed) {
      safetensors::read(file, place.entry, {part.col, row, part.cols, part.rows}, {out.data(), 1, part.cols});
    } else {
      safetensors::read(file, place.entry, {row, part.col, part.rows, part.cols}, {out.data(), part.cols, 1});
    }
  }

 private:
  struct Place {
    Path file;
    safetensors::Entry entry;
    bool transposed = false;
    int64_t first_row = 0;
  };

  std::map<std::string, Place> places_;
};

}  // namespace

std::vector<int64_t> HfTensor::shape() const {
  int64_t rows = 0;
  for (const Declaration& part : parts) rows += part.rows;
  if (!parts.front().is_matrix) return {rows};
  return transposed ? std::vector{parts.front().cols, rows} : std::vector{rows, parts.front().cols};
}

std::vector<HfTensor> hf_tensors(const Architecture& model) {
  const Family hf_class = hf_class_of(model);
  const Gpt gpt(model);
  std::vector<HfTensor> tensors;
  for (const Bucket& bucket : gpt.catalog().buckets()) {
    for (const Parameter& parameter : bucket.parameters) {
      const std::string name = hf_name(parameter.name, hf_class);
      const bool transposed = hf_class == Family::gpt2 && parameter.is_matrix && name.starts_with(kBlock.gpt2);
      if (tensors.empty() || tensors.back().name != name) tensors.push_back({.name = name, .transposed = transposed});
      tensors.back().parts.push_back(parameter);
    }
  }
  return tensors;
}

std::unique_ptr<StateSource> open_hf_weights(const Path& folder, const Architecture& model) {
  return std::make_unique<HfReader>(folder, model);
}

}  // namespace keel
