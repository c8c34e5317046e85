// Package tcp is the two-sided path in plain Go. It uses the node's one port, with TLS if the session has it, and needs
// nothing of either host.
//
// A session has one frame connection. Its callers' frames are pipelined there, and those that are ready at the same time
// share a system call, in both directions. A session may also open a few bulk connections. Each carries one call at a
// time, whose payload is written from where it lies and read straight into its place. So no small call waits behind a
// large transfer, and a large transfer can use several flows and cores.
//
// A connection starts with a hello from the client: [FirstByte], the connection's kind, and the session's secret. The
// node answers with one byte. After that both sides send messages. A message is a header of 8 bytes and a body. The
// header has the message's kind (2 bytes), its slot (2) and the body's length (4), all little-endian.
//
//	frame connection    client: frame ...                   node: frame ..., in any order
//	bulk connection     client: frame, payload              node: [payload,] frame
//	                    client: frame, payload              node: zero-copy payload
//	                    client: receipt                     node: frame
//
// The client's payload is empty if it has none. The last two lines are for a payload that the node sends with
// sendfile(2). The kernel then refers to the node's memory until the bytes are delivered, which on loopback means until
// the client has read them. So the node keeps the value pinned until it has the client's receipt, and only then sends
// the reply. If the session ends first, the memory may be reused, but the client gets no reply and so trusts no byte.
//
// # Locks
//
// outbox.mu, Socket.sealedMu, bulkPool.mu and Link.mu are all leaves, and none is held during a system call that waits.
//
// # Files
//
//	socket.go     a TCP socket below any TLS, and its writes; socket_read.go has its reads
//	stream.go     the hello, and the parser of messages
//	outbox.go     sending the frames of many goroutines with few system calls
//	buffers.go    the buffers that connections borrow for large sends
//	conn.go       the client's frame connection; bulk_conn.go has its bulk connections
//	link.go       the node's frame connection; bulk_link.go has its bulk connections
package tcp
