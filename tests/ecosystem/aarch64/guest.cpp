// Runs under qemu, and calls kernels for an x86 process as if they shared its memory.
// A page is fetched when a kernel first touches it, and the bytes that changed are sent back after the call.
// So this knows nothing of the kernels' structs.
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

constexpr uint64_t kPage = 4096, kMostPages = 4096;
enum Message : uint64_t { kDone, kRead, kWrite };

struct Call {
  char library[1024], function[128];
  uint64_t arguments[6];
};

char* pages[kMostPages];
char originals[kMostPages][kPage];
uint64_t page_count;

void receive(void* to, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t got = read(STDIN_FILENO, static_cast<char*>(to) + done, size - done);
    if (got <= 0) _exit(0);
    done += got;
  }
}

void send(Message kind, const void* address) {
  const uint64_t header[] = {kind, reinterpret_cast<uint64_t>(address)};
  fwrite(header, sizeof header, 1, stdout);
  if (kind == kWrite) fwrite(address, kPage, 1, stdout);
  fflush(stdout);
}

void fetch_page(int, siginfo_t* fault, void*) {
  char* page = reinterpret_cast<char*>(reinterpret_cast<uint64_t>(fault->si_addr) & -kPage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (page_count == kMostPages || mmap(page, kPage, PROT_READ | PROT_WRITE, flags, -1, 0) != page) _exit(1);
  send(kRead, page);
  receive(page, kPage);
  memcpy(originals[page_count], page, kPage);
  pages[page_count++] = page;
}

}  // namespace

int main() {
  struct sigaction action = {};
  action.sa_sigaction = fetch_page;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  for (Call call;;) {
    send(kDone, nullptr);
    receive(&call, sizeof call);
    void* library = dlopen(call.library, RTLD_NOW);
    void* function = library ? dlsym(library, call.function) : nullptr;
    if (!function) return fputs(dlerror(), stderr), 1;
    const uint64_t* a = call.arguments;
    reinterpret_cast<void (*)(...)>(function)(a[0], a[1], a[2], a[3], a[4], a[5]);
    for (; page_count; munmap(pages[page_count], kPage)) {
      --page_count;
      if (memcmp(pages[page_count], originals[page_count], kPage)) send(kWrite, pages[page_count]);
    }
  }
}
