// Runs llama.cpp on a few tokens, and writes what enters and leaves each FFN as raw float32: observe MODEL FOLDER
#include <cstdio>
#include <regex>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "llama.h"

static std::string folder;

static void save(const ggml_tensor * tensor, const std::string & name) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    FILE * file = fopen((folder + "/" + name).c_str(), "wb");
    fwrite(bytes.data(), 1, bytes.size(), file);
    fclose(file);
}

// Nodes are known by the weight that they use, as each architecture names its own nodes differently.
static bool observe(ggml_tensor * node, bool is_question, void *) {
    if (is_question) {
        return true;
    }
    const std::string first = node->src[0] ? node->src[0]->name : "";
    const std::string second = node->src[1] ? node->src[1]->name : "";
    const std::string own = node->name;
    std::smatch found;
    if (node->op == GGML_OP_MUL_MAT && std::regex_match(first, found, std::regex(R"((blk\.\d+)\.ffn_(up|gate_inp)\.weight)"))) {
        save(node->src[1], found.str(1) + ".input");
    } else if (std::regex_match(first, found, std::regex(R"((blk\.\d+\.ffn)_down(_shexp)?\.weight)"))) {
        save(node, found.str(1) + found.str(2));
    } else if (std::regex_match(second, found, std::regex(R"((blk\.\d+\.ffn)_down\.bias)"))) {
        save(node, found.str(1));
    } else if (std::regex_match(own, found, std::regex(R"(ffn_moe_out-(\d+))"))) {
        save(node, "blk." + found.str(1) + ".ffn_exps");
    }
    return true;
}

int main(int, char ** arguments) {
    folder = arguments[2];
    ggml_backend_load_all();
    llama_model * model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    if (!model) {
        return 1;
    }
    llama_context_params settings = llama_context_default_params();
    settings.cb_eval = observe;
    settings.n_threads = settings.n_threads_batch = 1;
    llama_context * context = llama_init_from_model(model, settings);
    const int count = 16;
    llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int at = 0; at < count; at++) {
        batch.token[at] = batch.pos[at] = at;
        batch.n_seq_id[at] = batch.logits[at] = 1;
        batch.seq_id[at][0] = 0;
    }
    return llama_decode(context, batch);
}
