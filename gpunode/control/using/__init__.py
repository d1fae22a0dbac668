"""What a client does with a profile: it chats, opens tunnels, and trusts the stack."""
