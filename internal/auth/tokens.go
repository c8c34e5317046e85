package auth

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/kvstore"
)

// A token is looked up by its digest, so the time that takes tells nothing of the token.
type digest [sha256.Size]byte

func digestOf(secret string) digest { return sha256.Sum256([]byte(secret)) }

const digestMark = "sha256:"

var (
	namePattern   = regexp.MustCompile(`^[\w.@-]{1,63}$`)
	secretPattern = regexp.MustCompile(`^[!-~]{16,512}$`)
	linePattern   = regexp.MustCompile(`^(\S+)\s+(\S+)\s+(\S+)(?:\s+("(?:[^"\\]|\\.)*"|[^"#\s]\S*))?(?:\s+#.*)?$`)
)

// parseTokens reads lines of NAME ROLE SECRET [PREFIX] into tokens.
func parseTokens(text string, tokens map[digest]*Grant) error {
	for number, line := range parse.Lines(text) {
		d, grant, err := parseToken(line)
		if err == nil && tokens[d] != nil {
			err = errors.New("another token has the same secret")
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
		tokens[d] = grant
	}
	return nil
}

func parseToken(line string) (d digest, _ *Grant, err error) {
	fields := linePattern.FindStringSubmatch(line)
	if fields == nil {
		return d, nil, errors.New("it is not NAME ROLE SECRET, perhaps followed by a PREFIX")
	}
	grant, secret, prefix := &Grant{Name: fields[1]}, fields[3], fields[4]
	if grant.Role, err = ParseRole(fields[2]); err != nil {
		return d, nil, err
	} else if !namePattern.MatchString(grant.Name) {
		return d, nil, errName
	} else if !secretPattern.MatchString(secret) {
		return d, nil, errors.New("the secret is not 16 to 512 characters of plain ASCII")
	}
	if prefix != "" {
		if prefix[0] == '"' {
			prefix, _ = strconv.Unquote(prefix)
		}
		if grant.Prefixes = []string{prefix}; prefix == "" || len(prefix) > kvstore.MaxKeySize {
			return d, nil, errors.New("the prefix is empty, wrongly quoted or longer than a key")
		}
	}
	digits, isDigest := strings.CutPrefix(secret, digestMark)
	if !isDigest {
		return digestOf(secret), grant, nil
	} else if decoded, err := hex.DecodeString(digits); err == nil && len(decoded) == len(d) {
		return digest(decoded), grant, nil
	}
	return d, nil, errors.New("the digest is not 64 hexadecimal digits")
}

var errName = errors.New("the name is not 1 to 63 letters, digits and _.@-")

// secretOf returns the one secret in a file, or else in text, or "" if both are empty.
func secretOf(what, text, path string) (_ string, err error) {
	if path != "" {
		if text, err = parse.File(path); err != nil {
			return "", unreadable(what, err)
		}
	} else if text == "" {
		return "", nil
	}
	var lines []string
	for _, line := range parse.Lines(text) {
		lines = append(lines, line)
	}
	if len(lines) != 1 || !secretPattern.MatchString(lines[0]) {
		return "", fmt.Errorf("the %s is not one word of 16 to 512 characters of plain ASCII", what)
	}
	return lines[0], nil
}

// unreadable leaves out the path, in case that is the secret itself.
func unreadable(what string, err error) error {
	if cause := errors.Unwrap(err); cause != nil {
		err = cause
	}
	return fmt.Errorf("read the %s file: %w", what, err)
}
