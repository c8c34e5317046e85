package sockowner

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// diagID is struct inet_diag_sockid of sock_diag(7). Its ports and addresses are big-endian.
type diagID struct {
	LocalPort, RemotePort [2]byte
	Local, Remote         [16]byte
	Interface             uint32
	Cookie                [2]uint32
}

// diagRequest is a netlink message with a struct inet_diag_req_v2.
type diagRequest struct {
	Header                          unix.NlMsghdr
	Family, Protocol, Extensions, _ uint8
	States                          uint32
	ID                              diagID
}

// diagReply is a netlink message with a struct inet_diag_msg.
type diagReply struct {
	Header                                      unix.NlMsghdr
	Family, State, Timer, Retransmits           uint8
	ID                                          diagID
	Expires, ReadQueue, WriteQueue, User, Inode uint32
}

const (
	allStates = ^uint32(0)
	noCookie  = ^uint32(0)
	// loopbackIndex is the interface index of lo in every network namespace. A query with it also finds a socket that
	// is bound to lo.
	loopbackIndex = 1
)

// fromDiag looks up one socket in the kernel's hash table. It returns [ErrUnknown] only if the kernel has described
// some socket. Any other error is inconclusive, because the kernel reports "no such socket" and "no sock_diag for TCP"
// in the same way.
func fromDiag(q query) (uint32, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	err = unix.Sendto(fd, encodeRequest(q), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	if err != nil {
		return 0, err
	}
	// The kernel has answered by the time that the send returns.
	message := make([]byte, 1024)
	n, from, err := unix.Recvfrom(fd, message, unix.MSG_DONTWAIT)
	if err != nil {
		return 0, err
	}
	sender, _ := from.(*unix.SockaddrNetlink)
	var reply diagReply
	_, err = binary.Decode(message[:n], binary.NativeEndian, &reply)
	if err != nil || sender == nil || sender.Pid != 0 || reply.Header.Type != unix.SOCK_DIAG_BY_FAMILY {
		return 0, fmt.Errorf("sock_diag describes no socket at %v", q.local)
	}
	// Where there is no such connection, the kernel describes any listener on its port instead.
	if !q.answeredBy(reply.socket()) {
		return 0, ErrUnknown
	}
	return reply.User, nil
}

// encodeRequest returns the netlink message that asks for q's socket.
func encodeRequest(q query) []byte {
	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: allStates}
	if q.local.Addr().Is4() {
		request.Family = unix.AF_INET // This also finds an IPv6 socket that has a v4-mapped address.
	}
	request.Header = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	request.ID = diagID{Interface: loopbackIndex, Cookie: [2]uint32{noCookie, noCookie}}
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], q.local.Port())
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], q.remote.Port())
	copy(request.ID.Local[:], q.local.Addr().AsSlice())
	copy(request.ID.Remote[:], q.remote.Addr().AsSlice())
	message, _ := binary.Append(nil, binary.NativeEndian, request) // A struct of fixed size always encodes.
	return message
}

func (r *diagReply) socket() socket {
	address := func(raw [16]byte, port [2]byte) netip.AddrPort {
		ip := netip.AddrFrom16(raw)
		if r.Family == unix.AF_INET {
			ip = netip.AddrFrom4([4]byte(raw[:4]))
		}
		return addrPort(ip, binary.BigEndian.Uint16(port[:]))
	}
	return socket{address(r.ID.Local, r.ID.LocalPort), address(r.ID.Remote, r.ID.RemotePort), r.User, r.Inode != 0}
}
