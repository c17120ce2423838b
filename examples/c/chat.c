/* chat MODEL: answers each line of standard input, and remembers the conversation. */

#include <lanner.h>
#include <stdio.h>
#include <string.h>

static int print_text(const lanner_event* event, void* file) {
  if (lanner_event_kind(event) != LANNER_EVENT_TEXT) return 0;
  size_t size;
  const char* text = lanner_event_text(event, &size);
  /* If nobody is reading, the answer is cancelled. */
  return fwrite(text, 1, size, file) != size || fflush(file) != 0;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s MODEL\n", argv[0]);
    return 2;
  }
  lanner_model* model;
  lanner_status status = lanner_load(argv[1], NULL, &model);

  lanner_params* request = lanner_params_new();
  lanner_params_set_number(request, "temperature", 0);
  lanner_params_set_integer(request, "max_tokens", 100);

  char line[4096];
  while (status == LANNER_OK && fgets(line, sizeof line, stdin)) {
    line[strcspn(line, "\r\n")] = 0;
    lanner_params_add_message(request, "user", line);
    lanner_result* answer;
    status = lanner_generate(model, request, print_text, stdout, &answer);
    lanner_params_add_message(request, "assistant", lanner_result_text(answer, NULL));
    lanner_result_free(answer);
    putchar('\n');
  }
  if (status != LANNER_OK) fprintf(stderr, "error: %s\n", lanner_last_error());

  lanner_params_free(request);
  lanner_model_free(model);
  return status != LANNER_OK;
}
