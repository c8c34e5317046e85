package access

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// OwnUserOnly has a loopback listener hang up on every other user of the host.
func OwnUserOnly(l net.Listener) net.Listener { return ownUser{l} }

type ownUser struct{ net.Listener }

func (l ownUser) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil || ownerOf(conn) == strconv.Itoa(os.Geteuid()) {
			return conn, err
		}
		_ = conn.Close()
	}
}

// ownerOf returns the user of a connection's other end, from the kernel's tables of sockets, or "".
func ownerOf(conn net.Conn) string {
	const local, remote, user, inode = 1, 2, 7, 9
	theirs, ours := conn.RemoteAddr().(*net.TCPAddr).AddrPort(), conn.LocalAddr().(*net.TCPAddr).AddrPort()
	// A table that changes while it is read may skip a row.
	for _, table := range slices.Repeat([]string{"/proc/net/tcp", "/proc/net/tcp6"}, 3) {
		text, _ := os.ReadFile(table)
		for line := range strings.Lines(string(text)) {
			// A socket that its process has closed has no inode, and shows root as its user.
			if row := strings.Fields(line); len(row) > inode && row[inode] != "0" && isAddress(row[local], theirs) && isAddress(row[remote], ours) {
				return row[user]
			}
		}
	}
	return ""
}

// isAddress reads the kernel's form: 32-bit words in the host's order, and a port.
func isAddress(text string, want netip.AddrPort) bool {
	digits, rightPort := strings.CutSuffix(text, fmt.Sprintf(":%04X", want.Port()))
	raw, err := hex.DecodeString(digits)
	if !rightPort || err != nil || len(raw)%4 != 0 {
		return false
	}
	for word := range slices.Chunk(raw, 4) {
		binary.NativeEndian.PutUint32(word, binary.BigEndian.Uint32(word))
	}
	ip, _ := netip.AddrFromSlice(raw)
	return ip.Unmap() == want.Addr().Unmap()
}
