#include "monitor/signals.hpp"

#include <execinfo.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <initializer_list>

#include "core/activity.hpp"

namespace keel::signals {
namespace {

std::atomic<int> requested = 0;

void say(std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (write(STDERR_FILENO, part.data(), part.size()) < 0) return;
  }
}

void handle(int signal, void (*handler)(int), int flags) {
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = flags;
  sigaction(signal, &action, nullptr);
}

void on_crash(int signal) {
  say({"\nerror: Keel crashed with ", name_of(signal), " in ", activity::describe().text(), "; the stack was:\n"});
  void* frames[64];
  backtrace_symbols_fd(frames, backtrace(frames, std::size(frames)), STDERR_FILENO);
  std::raise(signal);  // the default action is back, and may leave a core file
}

void on_stop_request(int signal) {
  if (requested.exchange(signal) == SIGINT && signal == SIGINT) {
    say({"\nstopped at once by a second SIGINT\n"});
    _exit(128 + SIGINT);
  }
  if (signal == SIGINT) say({"\nstopping after this step; interrupt again to stop at once\n"});
}

}  // namespace

void explain_crashes() {
  for (const int signal : {SIGPIPE, SIGXFSZ}) handle(signal, SIG_IGN, 0);
#ifdef KEEL_SANITIZE
  return;  // the sanitizer's report says more
#endif
  void* frame = nullptr;
  backtrace(&frame, 1);  // its first call loads a library, which a handler must not
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT})
    handle(signal, on_crash, SA_RESETHAND | SA_NODEFER);
}

void catch_stop_requests() {
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) handle(signal, on_stop_request, SA_RESTART);
}

int stop_request() { return requested; }

std::string_view name_of(int signal) {
  switch (signal) {
    case SIGTERM: return "SIGTERM";
    case SIGINT: return "SIGINT";
    case SIGUSR1: return "SIGUSR1";
    case SIGKILL: return "SIGKILL";
    case SIGSEGV: return "SIGSEGV";
    case SIGBUS: return "SIGBUS";
    case SIGILL: return "SIGILL";
    case SIGFPE: return "SIGFPE";
    case SIGABRT: return "SIGABRT";
    default: return "a signal";
  }
}

}  // namespace keel::signals
