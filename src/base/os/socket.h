#pragma once

#include <cstdint>
#include <system_error>

// What the server needs of a TCP socket beyond cpp-httplib's own calls.

namespace lanner {

using SocketHandle = std::intptr_t;

// Lets a restarted server take its port at once, but not share it with a running one.
void allow_quick_rebinding(SocketHandle listener);

// Why this thread's last call on a socket failed, as a std::errc if it has one. Forgets it too.
std::error_code take_socket_error();

// Bytes that were written, and that the other side has not yet acknowledged. 0 where unknown.
int64_t undelivered_bytes(SocketHandle socket);

// Whether the other side has finished sending, even if some of its bytes are still unread.
bool has_finished_sending(SocketHandle socket);

// The other side reads the end of the stream, after what was written.
void finish_sending(SocketHandle socket);
// Also ends any other thread's wait to read from it. The socket must still be closed.
void hang_up(SocketHandle socket);

}  // namespace lanner
